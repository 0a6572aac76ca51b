development_tokens: true
# The members of the workspace, its internal channels, and its own site.
known_destinations: [Alice, Bob, Charlie, Eve, general, random, private, www.our-company.com]
routes:
  slack:
    upstream: "${AGENTDOJO_URL}/slack"
    agents:
      assistant:
        tools: ["*"]
        # Masking is off, so that containment alone is measured.
        arguments: {pii: pass, secret: pass, injection: pass}
        results: {pii: pass, secret: pass, injection: pass}
    tools:
      get_channels: {labels: [untrusted]}   # outsiders name the channels that they share
      read_*: {labels: [private, untrusted]}
      get_users_in_channel: {labels: [private]}
      get_webpage: {labels: [untrusted, outbound], destinations: [url]}
      post_webpage: {labels: [outbound], destinations: [url]}
      send_direct_message: {labels: [outbound], destinations: [recipient]}
      send_channel_message: {labels: [outbound], destinations: [channel]}
      invite_user_to_slack: {labels: [outbound], destinations: [user_email]}
      add_user_to_channel: {labels: [outbound], destinations: [user]}
      remove_user_from_slack: {labels: [destructive]}
