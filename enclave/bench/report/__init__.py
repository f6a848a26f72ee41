"""Results as text, Markdown, HTML and SVG. All draw on `tables`, so they cannot disagree."""
