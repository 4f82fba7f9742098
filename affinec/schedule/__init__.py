"""Plans to legs, messages, rounds and arenas."""
