"""The class-domain task-adaptive auto-prompt branch of the TAVP paper."""
