"""Finding a backdoor when neither its trigger nor its marker is known."""
