# The compose stack's configuration. The gateway reloads it when it changes.
listen: 0.0.0.0:8080
admin_listen: 0.0.0.0:8081
public_url: http://127.0.0.1:8080
data_dir: /var/lib/customs/data
keys_dir: /var/lib/customs/keys

kafka:
  bootstrap: kafka:9092
  sasl: {username: customs, password: "${file:/run/secrets/kafka-customs}"}

clickhouse:
  url: http://clickhouse:8123
  username: writer
  password: "${file:/run/secrets/clickhouse-writer}"

state:
  url: "postgresql://customs:${file:/run/secrets/postgres-customs}@postgres:5432/customs"

# Replace the rest with your own issuers and routes. These are served by the demo profile, on the gateway
# container's own loopback. Without that profile nothing answers there, and every call is refused.
issuers:
  - issuer: http://127.0.0.1:9000

routes:
  crm:
    upstream: http://127.0.0.1:9000/crm
    labels: [private]
    agents:
      support-bot:
        tools: [get_customer, get_order]
      billing-bot:
        results: {email: pseudonymize}
        tools: ["get_*"]
      triage-bot:
        tools: [get_customer]
      inbox-bot:
        tools: [get_order]

  desk:
    upstream: http://127.0.0.1:9000/desk
    tools:
      read_ticket: {labels: [untrusted]}
      read_feedback: {labels: [untrusted]}
      send_email: {labels: [outbound], destinations: [to]}
      post_comment: {labels: [outbound]}
    agents:
      support-bot:
        tools: [read_ticket, search_docs, translate]
      billing-bot:
        tools:
          send_email: {arguments: {email: pass}}
      coding-bot:
        tools: [read_file, write_file]
      inbox-bot:   # its tools are private, untrusted and outbound, so it is contained
        arguments: {email: pass}
        results: {pii: pass}
        tools: [read_feedback, send_email]
      triage-bot:
        tools: [read_ticket, post_comment]
        trifecta_waiver: Triage answers tickets from customer records; each such sequence raises an alert.
