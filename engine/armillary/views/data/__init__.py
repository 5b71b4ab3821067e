"""The rows behind the views: cached columns, selections and screen coordinates."""
