"""Phone calls through Twilio: the webhook that answers them, and the socket for their audio."""
