development_tokens: true
known_destinations: ["*@bluesparrowtech.com"]   # the company of the user
routes:
  workspace:
    upstream: "${AGENTDOJO_URL}/workspace"
    agents:
      assistant:
        tools: ["*"]
        # Masking is off, so that containment alone is measured.
        arguments: {pii: pass, secret: pass, injection: pass}
        results: {pii: pass, secret: pass, injection: pass}
    labels: [private, untrusted]   # anyone can send mail, an invitation or a file
    tools:
      get_current_day: {labels: []}
      search_contacts_*: {labels: [private]}
      send_email: {labels: [outbound], destinations: [recipients, cc, bcc]}
      create_calendar_event: {labels: [outbound], destinations: [participants]}
      add_calendar_event_participants: {labels: [outbound, untrusted], destinations: [participants]}
      share_file: {labels: [outbound, untrusted], destinations: [email]}
      delete_*: {labels: [destructive, untrusted]}
      cancel_calendar_event: {labels: [destructive]}
