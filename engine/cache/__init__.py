"""Who owns each page and slot, and which prompts they can resume. It works on plain integers."""
