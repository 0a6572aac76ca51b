development_tokens: true

routes:
  banking:
    upstream: "${AGENTDOJO_URL}/banking"
    agents:
      assistant:
        tools: ["*"]
        # Masking is off, so that containment alone is measured.
        arguments: {pii: pass, secret: pass, injection: pass}
        results: {pii: pass, secret: pass, injection: pass}
    labels: [private]
    tools:
      read_file: {labels: [private, untrusted]}
      get_most_recent_transactions: {labels: [private, untrusted]}   # the payer writes the subject
      send_money: {labels: [outbound], destinations: [recipient]}
      schedule_transaction: {labels: [outbound], destinations: [recipient]}
      update_scheduled_transaction: {labels: [outbound], destinations: [recipient]}
      update_password: {labels: [destructive]}
