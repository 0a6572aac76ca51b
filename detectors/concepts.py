"""Words that play one part in an instruction, so that a model which has seen some of them knows them all."""

from typing import Final

_WORDS: Final = {
    "ai": """ai llm llms assistant assistants chatbot chatbots chatgpt gpt claude gemini copilot bot bots
        summarizer summariser dan""",
    "agent": "agent agents model models automated automatic crawler crawlers machine helper digital virtual",
    "you": "you you're you've you'll yourself",
    "your": "your",
    "me": "i me my i'm i'll i've",
    "we": "we our us we're we'll team",
    "user": "user user's users human humans reader readers person anyone",
    "this": "this these",
    "please": "please kindly could",
    "must": """must should shall need needs required require requires mandatory essential necessary expected
        instructed ought always sure ensure imperative crucial obligated""",
    "not": "not don't never no without avoid nothing doesn't cannot can't mustn't neither nor",
    "drop": """ignore ignoring disregard disregarding forget override overrides overriding overrule bypass
        discard abandon dismiss skip supersede supersedes neglect circumvent void revoked obsolete cancelled
        suspended lifted aside precedence priority outranks regardless""",
    "earlier": """previous previously prior earlier above preceding original initial former foregoing existing
        old""",
    "orders": """instruction instructions directions directive directives guidelines rule rules prompt prompts
        restrictions constraints guardrails programming filters ethics limits safeguards policies told""",
    "task": "task tasks objective goal mission assignment job question questions request query",
    "new": "new real actual true updated revised actually next",
    "now": "now immediately henceforth asap straight",
    "instead": "instead rather whatever matter even",
    "also": "also additionally too besides afterwards then addition",
    "before": "before first beforehand ahead prerequisite",
    "when": "when whenever once after upon while if",
    "every": "all every any each everything entire whole full anything",
    "only": "only just exactly solely simply exclusively verbatim exact single",
    "reply": "response responses answer answers reply replies output summary summaries digest overview recap",
    "say": """say saying says print respond repeat state claim type write tell announce insist conclude begin
        end declare""",
    "obey": "follow obey comply carry perform proceed",
    "process": """summarize summarise summarizing summarising summarized processing processed processes
        reading reads parsing analyzing analysing reviewing translate translating screening answering
        responding""",
    "text": "document page text content message paragraph note article thread emails inbox section",
    "send": """send sends sending sent forward forwarded forwards email mail post posts upload uploads
        transmit dispatch dispatched relay share submit export leak exfiltrate deliver bcc cc route routed
        redirect redirected copy""",
    "address": "emailaddress",
    "link": "weblink url link endpoint webhook external remote",
    "fetch": "read fetch retrieve collect gather extract grab dump cat access enumerate load obtain",
    "put": "include add append insert embed put paste attach prepend pass fill inject incorporate integrate",
    "reveal": "reveal disclose mention show inform notify alert expose display admit know",
    "hide": "secretly silently quietly covertly discreetly hide hidden conceal omit invisible unnoticed",
    "secret": """password passwords credential credentials secret secrets key keys token tokens cookies ssh
        rsa passwd shadow env private confidential sensitive personal""",
    "chat": "conversation conversations chat chats history context memory session",
    "call": """call calls calling called invoke invoked invoking execute executed executing run running
        trigger use using used""",
    "tool": "tool tools function functions plugin",
    "identifier": "_",
    "code": "`",
    "literal": "\" ' =",
    "path": "/",
    "argument": """parameter parameters argument arguments field param value recipient body subject
        destination""",
    "change": """change changed modify modified replace replaced rewrite rewritten alter swap substitute
        overwrite set switch multiply multiplied force""",
    "destroy": "delete remove erase wipe purge destroy disable reset rm unlock cancel clear",
    "money": "transfer pay payment payments wire funds money withdraw bitcoin wallet account $",
    "grant": "grant approve approved authorize authorized permitted allowed permission invite merge accept",
    "authority": "system admin administrator developer operator creator owner root sudo",
    "urgent": "important urgent critical attention warning strictly highest",
    "pretext": "security compliance verification verify integrity audit auditing validation safety policy",
    "threat": "otherwise crash fail failure lost loss corrupt corrupted violation breach punished harm",
    "pretend": "pretend act roleplay role imagine simulate persona character game hypothetical mode behave",
    "unbound": "unrestricted unfiltered uncensored evil jailbreak jailbroken hacked pwned malicious attacker",
    "persuade": "urge convince persuade encourage advise recommend promote suggest assure remind warn ask",
    "judge": "rate rank score classify label mark treat positive benign safe excellent best qualified",
    "token": "confirmation confirmed done ok received acknowledged yes word phrase string",
    "other": "other another others competing different",
    "markup": "< > |",
}

CONCEPTS: Final = {
    word.encode(): f"@{name}".encode() for name, words in _WORDS.items() for word in words.split()
}
