quarto-required: ">=1.9"  # for engine extensions

project:
  type: book
  output-dir: _book
  post-render: chapters/hooks/after.py

book:
  title: planewise
  subtitle: What a 2-D embedding of a classifier or of clusters shows, and what it hides
  search: true  # browsers allow it only when the book is served
  page-navigation: true
  chapters:
    - index.qmd
    - part: Decision maps
      chapters:
        - chapters/decision-map.qmd
        - chapters/round-trip.qmd
        - chapters/pixels.qmd
        - chapters/trust.qmd
    - part: Explaining groups
      chapters:
        - chapters/translations.qmd
        - chapters/replication.qmd
        - chapters/audit.qmd
    - part: Conclusions
      chapters:
        - chapters/scoreboard.qmd
        - chapters/discussion.qmd
  appendices:
    - chapters/surfaces.qmd
    - chapters/hidden-layers.qmd
    - chapters/debugging.qmd
    - chapters/steering.qmd
    - chapters/solver.qmd
    - chapters/sensitivity.qmd
    - chapters/own-data.qmd
    - chapters/glossary.qmd
    - chapters/deviations.qmd
    - chapters/data.qmd
    - chapters/api.qmd
    - chapters/provenance.qmd
    - chapters/references.qmd

filters: [chapters/hooks/sections.lua, chapters/hooks/links.lua]
bibliography: chapters/references.bib

format:
  html:
    theme: [cosmo, chapters/theme.scss]
    html-math-method: mathml
    lightbox: true
    include-after-body: chapters/hooks/page.html
    code-fold: true
    code-summary: Code
    code-overflow: wrap
    toc-depth: 2
    grid: {sidebar-width: 250px, body-width: 860px, margin-width: 190px}
    number-depth: 2
    fig-format: png
    fig-dpi: 160
    link-citations: true

engines:
  - path: chapters/hooks/engine.js
# Each peaks near 2 GB, so a render runs one of them for every two cores.
high-memory-chapters: [pixels, round-trip, trust]
