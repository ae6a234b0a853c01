"""The default method: score real refits, and search for the strengths that score best."""
