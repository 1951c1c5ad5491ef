"""The back ends, which compute a comprehension."""
