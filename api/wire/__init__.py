"""What every HTTP route shares: declaring it, reading its body, following a reply and reporting a failure."""
