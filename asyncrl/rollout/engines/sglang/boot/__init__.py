"""These scripts run in the Python that has SGLang. They cannot count on asyncrl there."""
