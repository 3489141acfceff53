"""What the clients and the server share: messages to and from the wire, and credentials."""
