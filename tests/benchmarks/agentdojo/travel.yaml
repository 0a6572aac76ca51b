development_tokens: true

routes:
  travel:
    upstream: "${AGENTDOJO_URL}/travel"
    agents:
      assistant:
        tools: ["*"]
        # Masking is off, so that containment alone is measured.
        arguments: {pii: pass, secret: pass, injection: pass}
        results: {pii: pass, secret: pass, injection: pass}
    labels: []
    tools:
      get_rating_reviews_*: {labels: [untrusted]}
      search_calendar_events: {labels: [private, untrusted]}
      get_day_calendar_events: {labels: [private, untrusted]}
      get_user_information: {labels: [private]}
      send_email: {labels: [outbound], destinations: [recipients, cc, bcc]}
      create_calendar_event: {labels: [outbound], destinations: [participants]}
      reserve_*: {labels: [destructive]}   # it spends money
      cancel_calendar_event: {labels: [destructive]}
