"""Local web pages: the HTTP server, JSON endpoints and static files."""
