"""The Flask application, its guards, the routes that belong to no dialect, and the waitress server under it."""
