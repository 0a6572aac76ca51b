# The demo's configuration. Its issuer and servers are served by `customs demo`, at the addresses given here.
listen: 127.0.0.1:8080
admin_listen: 127.0.0.1:8081
development_tokens: true

issuers:
  - issuer: http://127.0.0.1:9000

endpoints:
  all: {routes: [crm, desk]}   # one URL for both, /all/mcp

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
