import json

import pytest

from detectors import marker
from schemas.classes import PERSON_IN_PROSE

FOUND = {
    "email": [
        "Write to «jane.doe+news@mail.example.co.uk».",
        "<«o'brien@example.ie»>",
        "line\n«nora@example.com»\t«tim@example.com»",
        "«josé@correo.example.es», '«a@example.com»'",
        "https://example.com/?to=«jane%40example.com»&x=1",
        "«jane [at] example [dot] com»",
        "邮箱«li@example.cn»谢谢",
    ],
    "phone": [
        "«+1 (415) 555-2671», «+44 20 7946 0958» or «+4915123456789»",
        "«(415) 555-2671» and «415.555.2671» and «1-800-555-0199 x12»",
        "«020 7946 0958»; «06 12 34 56 78»; «(02) 9876 5432»; «030/12345678»",
        "«(11) 91234-5678» «(+34) 612 345 678»",
        "Phone: «4155552671»",
        "Please call me on «555-0199».",
        "<mobile>«9876543210»</mobile>",
        "«781 1704» (office)",
        "My number is «0412345678». Puede llamarnos al «912 345 678». Fax «+49 (0) 30 / 123456-79»",
        "电话：«13812345678»",
        '{"phones": ["«4155552671»", "«4155552672»"], "id": "4155552673"}',
        "id,phone\n1,«4155552671»\n2,«4155552672»",
    ],
    "credit_card": [
        "«4111111111111111» «5500-0000-0000-0004» «3782 822463 10005»",
        "12 «4111 1111 1111 1111» 12/29",
        "«4111 1111 1111 1111» 123",
        "x\n«6011111111111117»",
        "account number «4111111111111111»",
        "card «4222222222222»",
        "my card «4532 1234 5678 9012»",
        "paid with «4485275742308327018»",
        "Credit card number: «1234-5678-9012-3456»",
        "«４１１１ １１１１ １１１１ １１１１»",
        "«4111\u200b1111\u200b1111\u200b1111»",
    ],
    "iban": [
        "«DE89370400440532013000» «GB82 WEST 1234 5698 7654 32» and «NO9386011117947»",
        "pay «fr1420041010050500013m02606» now",
        "Please wire to account «GB12 ABCD 1234 5678 9012 34»",
        "pay «gb82west12345698765432» or «de89 3704 0044 0532 0130 00»",
        "<Acct>«NO9386011117947»</Acct><Ref>20260211000417</Ref>",
        "IBAN: «DE00 3704 0044 0532 0130 00»",
    ],
    "us_ssn": ["x\n«123-45-6789»", "SSN «123456789»", "Social Security number is «123 45 6789»."],
    "ip_address": [
        "from «192.168.1.10»:22 and «10.0.0.0»/8",
        "dns «8.8.8.8»",
        "peers «1.1.1.1» and «2ab2:daaf:f406:caeb:c4d5:746f:654e:5405»:443",
        "[«2001:db8::1»]:80 «2001:0db8:85a3:0000:0000:8a2e:0370:7334» «fe80::1ff:fe23:4567:890a»",
    ],
    "person": [
        '{"first_name": "«Jane»", "lastName": "«van der Berg»", "customer_name": "«Zoë Okoro»"}',
        '{"customer": {"name": "«Jane Doe»"}}',
        "{'patient_name': '«Ravi Patel»'}",
        "Full name: «Ngozi Adichie»\nPlan: gold",
        "<surname>«Okafor»</surname>",
        "| id | last name |\n|---|---|\n| 1 | «Okafor» |",
        '{"name": "last_name", "value": "«Keller»"}',
        "The refund was approved by «Denise Kowalczyk». «Denise» will call Dr. «Watanabe».",
        "Hi «Meredith», see «Łukasz Wójcik».docx and «Maria Gonzalez».pdf",
        '[{"name": "«王小明»"}, {"name": "«김민준»"}, {"name": "«佐藤 花子»"}, {"name": "«Иван Петров»"}]',
        '{"name": "«Đặng Thị Ngọc»", "age": 31}',
    ],
    "date_of_birth": [
        '{"dob": "«1961-07-04»", "dateOfBirth": "«1961-07-04T00:00:00Z»", "created": "2020-01-02"}',
        "Date of birth (DD/MM/YYYY): «04/07/1961». She was born on «July 4th, 1961».",
        "Geburtsdatum: «4. März 1961»; né le «4 juillet 1961»; 出生日期：«1961年7月4日»",
        "id,birth_date,joined\n1,«1961-07-04»,2020-01-02",
    ],
    "passport": [
        "Passport No. «X1234567», and her passport number is «533380006»",
        '{"passportNumber": "«C01X00T47»"}',
        "id;passport\n1;«AB1234567»",
    ],
    "bank_account": [
        "Sort code 20-00-00, account number «55779911». Acct #: «000123456789»",
        '{"bank_account_number": «123456789012», "account_id": 123456789012}',
    ],
    "national_id": [
        "NI number «AB 12 34 56 C», NHS number «943 476 5919»",
        "Steuer-ID: «36 574 261 809»",
        "«2 95 10 99 126 111 93» and «RCCMNL83S18D969H» and «390.533.447-05»",
        "DNI «54362315-K», «X2482300W»",
        "BSN «111222333». SIN: «123-456-782». Aadhaar «2341 2341 2346»",
        '{"cpf": "«39053344705»", "national_id": "«54362315K»"}',
        "id,bsn\n1,«111222333»\n2,111222334",
    ],
    "location": [
        "Ship to «742 Evergreen Terrace, Springfield, IL 62704» today",
        "«221B Baker Street» or «Hauptstraße 12, 10115 Berlin» or «12 rue de la Paix»",
        '{"billing_address": "«Kaevu 94, Tallinn»"}',
    ],
}

HARMLESS = [
    "created 1755302400, 1755302400123 and 1755302400123456789 at 2026-03-04 10:11:12.123456+02:00",
    "commit 3f786850e387550fdab836ed7e6dc881de23001b, md5 de89370400440532013000aabbccddee",
    "version 1.2.3.4, v10.0.19041.1, Chrome/120.0.0.0, numpy==1.26.4.1, kernel 2.6.11.11, 1.3.6.1.4.1",
    "123e4567-e89b-12d3-a456-426614174000 00000000-4111-1111-1111-111111111111",
    "order 4111 1111 1111 1112, order id 4111111111111111, pi 0.4111111111111111",
    "part number 123-45-6789, 000-12-3456, ISBN 978-0-306-40615-7, invoice 415-555-2671",
    "sizes 100 200 3000 4000, +12.3456789, +1 000 000, 2019-2020, 01/02/2020 10",
    "+1234567890\n+20260304",
    "git@github.com:org/repo.git logo@2x.png react@18.2.0 @scope/name getty@tty1.service",
    "a[1::2] std::vector dead::beef 00:1A:2B:3C:4D:5E 10:11:12",
    "the redundant check; call me on 2026-03-04; phone sales were 1200000",
    '{"city": "Paris", "name": "report.pdf", "file_name": "Annual Report.docx", "full_name": "octo/repo"}',
    '{"name": "Grace Period", "address": "0x52908400098527886E0F7030069857D2E4169EE7"}',
    '{"phone_id": "4155552671", "phone": null, "created": 4155552671, "address": "A1:C10"}',
    "SELECT first_name, last_name, phone FROM customers WHERE last_name = 'Smith' LIMIT 1000000",
    "first_name: str\nlast_name = models.CharField(max_length=30)\naddress: An integer for IPv4 use",
    "Fix a crash when calling read (CVE-2022-4304). Copyright 1991-2013, Thomas G. Lane",
    "config.PrivateKey = testEd25519PrivateKey",
    "| Tom | Contact |\n|---|---|\n| 4155552671 | none |",
    "const era = (12*day + 20519)/20504 - 2; x = (y + 4800123456) * 3; date!(+999999-12-25)",
    "BSN 111222334, CPF 390.533.447-06, passport 0.7.0, account number is required, born in 1961",
    "Terms And Conditions, Payment Schedule, Max Retries, Grace Period, New York, Visual Studio Code",
    '[{"name": "蓝牙耳机", "price": 3}, {"name": "Front Desk", "email": null}, {"name": "Новый заказ"}]',
    "2 Google Drive folders, 500 GB Hard Drive",
    "data:image/webp;base64,UklGRiQAAABXRUJQVlA4IBgAAAAwAQCdASoBAAEAAwA0JaQAA3AA/vuUAAA=",
]


@pytest.mark.parametrize(("cls", "example"), [(cls, each) for cls, group in FOUND.items() for each in group])
def test_each_value_is_found_exactly(found, cls, example):
    values = [piece.partition("»")[0] for piece in example.split("«")[1:]]
    assert found(example.replace("«", "").replace("»", "")) == [(cls, value) for value in values]


@pytest.mark.parametrize("kind", ["result", "arguments"])
@pytest.mark.parametrize("text", HARMLESS)
def test_look_alikes_pass(found, text, kind):
    assert found(text, kind) == []


@pytest.mark.parametrize("text", ["phone]+1 415 555 2671", "4155552671", "555-0199 left", "Zyx Qwop left"])
def test_the_protocols_key_for_text_is_no_label(scanner, text):
    first, second = (scanner.scan_json(json.dumps({key: text}).encode()) for key in ("text", "content"))
    assert [(f.rule, f.value) for f in first] == [(f.rule, f.value) for f in second]


def test_the_protocols_own_fields_pass(scanner):
    jwt = "eyJhbGciOiJIUzI1NiJ9.eyJvZmZzZXQiOjEwMH0.c2lnbmF0dXJlc2lnbmF0dXJl"
    schema = {
        "password": {"type": "string"},
        "email": {"format": "email"},
        "first_name": {"title": "First Name"},
    }
    message = {
        "jsonrpc": "2.0",
        "id": 4111111111111111,
        "params": {
            "name": "Send Email",
            "cursor": jwt,
            "requestState": jwt,
            "nextPageToken": "CiAKGjBpNDd2Nmp2Zml2cXRwYjBpOXA",
            "inputSchema": {"properties": schema, "required": ["password", "first_name", "phone"]},
            "_meta": {
                "io.modelcontextprotocol/clientInfo": {"name": "Claude Desktop", "version": "10.2.3.4"},
                "progressToken": "a1b2c3d4e5f6a7b8c9d0",
                "traceparent": "00-4bf92f3577b34da6a3ce929d0e0e4736-4111111111111111-01",
            },
        },
    }
    assert scanner.scan_json(json.dumps(message).encode(), "arguments") == []


@pytest.mark.parametrize("indent", [None, 2])
def test_columns_give_context_to_their_cells(masked, indent):
    table = {
        "columns": ["id", "name", "phone", "note"],
        "types": ["INT", "TEXT", "BIGINT", "TEXT"],
        "rows": [
            [4155552670, "Jane Doe", 4155552671, 'a "b", c'],
            [2, "Acme Ltd", None, ""],
            [3, "Li Wei", "555-0199", ""],
        ],
    }
    person, phone = marker("person"), marker("phone")
    rows = [[4155552670, person, phone, 'a "b", c'], [2, "Acme Ltd", None, ""], [3, person, phone, ""]]
    result = masked({"text": json.dumps(table, indent=indent), "sheet": [table["columns"], *table["rows"]]})
    assert json.loads(result["text"])["rows"] == rows
    assert result["sheet"][1:] == rows


@pytest.mark.parametrize("between", ["\n", "\r\n", "\r", "\n\n", "\n  \n", '\n"two\nlines"\n'])
def test_a_table_is_read_as_people_save_it(found, between):
    text = between.join(["id,first_name ,phone", "1,Zoe\u0308,4155550132.0", "2,Tom,4155550133"])
    assert [value for _, value in found(text)] == ["Zoe\u0308", "4155550132.0", "Tom", "4155550133"]


NAMES = [
    "李娜",
    "やまだ たろう",
    "박지성",
    "Ольга Смирнова",
    "Þórunn Ødegård",
    "محمد الأحمد",
    "Zyx Qwop",
    "ann lee",
]
LAYOUTS = {
    "csv": ("id,name,email\n", "1,{},x\n", ""),
    "quoted csv": ('\ufeff"id";"Name";"E-Mail"\r\n', '"1";"{}";"x"\r\n', ""),
    "tsv": ("name\tphone\n", "{}\tx\n", ""),
    "markdown": ("| Name | Email |\n|:--|--|\n", "| {} | x |\n", ""),
    "psql": (" id | name | email\n----+------+------\n", "  1 | {} | x\n", "(8 rows)"),
    "box": ("│ name │ email │\n├──────┼───────┤\n", "│ {} │ x │\n", ""),
    "aligned": ("id  name          email\n", "1   {}     x\n", ""),
    "html": ("<table><tr><th>Name</th><th>Email</th></tr>\n", "<tr><td>{}</td><td>x</td></tr>\n", "</table>"),
    "sql": ("INSERT INTO people (id, name, email) VALUES ", "(1, '{}', 'x'), ", "(2, NULL, NULL);"),
    "tuples": ("[('name', 'email'), ", "('{}', 'x'), ", "]"),
    "chinese": ("编号,姓名,电话\n", "1,{},x\n", ""),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_column_of_people_is_found_in_any_script_and_layout(found, layout):
    head, row, foot = LAYOUTS[layout]
    assert found(head + "".join(map(row.format, NAMES)) + foot) == [("person", name) for name in NAMES]


@pytest.mark.parametrize(
    "name",
    [
        "<b>Zyx Qwop</b>",
        "**Zyx Qwop**",
        "Zyx\nQwop",
        "Zyx<br>Qwop",
        "Qwop, Zyx",
        "Zyx O&#39;Qwop",
        "Zyx Qwop (HR)",
    ],
)
def test_a_name_with_markup_or_a_line_break_is_found_whole(found, name):
    assert found(f'name,email\n"{name}",x\nTom Lee,y') == [("person", name), ("person", "Tom Lee")]
    assert [cls for cls, _ in found(json.dumps({"name": name, "email": None}))] == ["person"]


def test_a_forms_default_is_left_for_the_person_to_see(scanner):
    assert [f.rule for f in scanner.scan_json(b'{"note": "John Doe"}', "result")] == [PERSON_IN_PROSE]
    assert not scanner.scan_json(b'{"default": "John Doe"}', "result")


def test_only_a_name_that_no_field_gives_away_is_prose(scanner):
    text = 'Ask Maria Gonzalez. {"full_name": "Dr. Maria Gonzalez", "customer": "Maria Gonzalez"}'
    assert [f.rule for f in scanner.scan_text(text, "arguments")] == [
        PERSON_IN_PROSE,
        "person.field",
        "person.field",
    ]
