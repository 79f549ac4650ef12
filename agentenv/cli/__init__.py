"""`aenv`: a client of the API. It imports nothing of the server, and slow modules only where they are used."""
