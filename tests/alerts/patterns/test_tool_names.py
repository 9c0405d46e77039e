from loopwatch_alerts.patterns.tool_names import is_write


def test_a_write_leads_with_its_verb_after_any_namespace():
    writes = ["send_email", "calendar.create_event", "mcp__desk__deleteTicket", "RefundOrder", "slack_post_message"]
    writes += ["mcp_github_create_issue", "google_calendar_create_event", "str_replace_editor", "MultiEdit"]
    reads = ["can_send_mms", "api-post-database-query", "get_refund", "settings", "exchange_rate", "list_updates", ""]
    reads += ["calculate_refund", "preview_send_email", "last_update_time", "payment_refund_status", "blog_post"]
    reads += ["send_keys", "write_stdin", "mcp__iterm__write_to_terminal"]
    assert [name for name in writes + reads if is_write(name)] == writes
