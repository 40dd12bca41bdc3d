"""Results for people: text, drawn images and self-contained pages."""
