# An example of the common settings. Copy what you need to loopwatch.yaml, in the folder where Loopwatch runs,
# and try it with `loopwatch config check`. docs/settings.md lists all keys and their defaults.

# The address that links in notifications begin with.
public_url: https://loopwatch.example.com

# An address is a secret, so it comes from a variable (url_env) or a file (url_file).
channels:
  oncall:
    type: slack
    url_env: ONCALL_SLACK_URL
    digest_every: 5m # after a problem's first alert, the rest come as a digest this often
  tickets:
    type: webhook
    url_env: TICKETS_URL
    secret_env: TICKETS_SECRET # signs each request
  email:
    type: apprise # also Teams, PagerDuty and many more
    url_env: EMAIL_URL # such as mailtos://user:password@smtp.example.com?from=…&to=…
    include_content: false # true adds the repeated call's arguments and result

# The first route that matches decides. An alert that matches none goes to every channel.
routes:
  - environment: [dev, test]
    channels: []
  - severity: critical
    channels: [oncall, tickets]
  - severity: warning
    channels: [email, tickets]

# For every service.
rules:
  cost_per_trace:
    usd: 2.50 # in place of a limit that is learned for each service
  duplicate_response: off

# For a tool in any service. `*` stands for any text.
tools:
  get_job_*:
    polls: true # patience of 20 calls, in place of 3
  checkout:
    writes: true # its name has no verb that says so
  search:
    ignore_arguments: [request_id]
  think:
    ignore: true

# For one service, over all of the above.
services:
  research-agent:
    rules:
      llm_calls_per_trace:
        calls: 400
      service_quiet:
        after: 30m
    tools:
      fetch_page:
        rules:
          tool_loop:
            repeats: 5

# Dollars a million tokens, for a model with no list price or one that you pay less for.
prices:
  in-house-7b: { input: 0.20, output: 0.60, cache_read: 0.05 }

custom_rules:
  - name: slow_run
    trace: duration_seconds
    above: 600
    service: support-*
  - name: user_overspend
    spend_by: user
    window: 1h
    above: 20
    severity: critical
    advice: Check whether this account is scripting the agent.
  - name: customer_budget
    spend_by: tenant.id
    window: month
    above: 20
    stop: true # guarded runs of a customer that is over are ended
  - name: failing_tool
    every: 1m
    sql: |
      SELECT service, tool, countIf(failed) AS failures
      FROM tool_calls
      WHERE received_at > now() - INTERVAL 10 MINUTE
      GROUP BY service, tool
      HAVING failures >= 20

retention:
  content_days: 7
  facts_days: 30
  max_gb: 50
