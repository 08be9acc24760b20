"""Names that act as markup in HTML, spreadsheets, LaTeX, Markdown or Matplotlib."""

NAMES = [
    "<script>alert(1)</script>",
    "=1+1",
    "a_b & 50%",
    '"><img src=x onerror=alert(1)>',
    r"$\frac{x$ \input{y} #^~|",
    "[é](x) *b* --",
]
