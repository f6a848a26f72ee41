analyse:
  description: |
    Summarise this vendor's delivery record.
    Vendor: {vendor}
  expected_output: The number of late deliveries, and the worst delay.
  agent: analyst

report:
  description: Recommend whether to keep {vendor}.
  expected_output: One paragraph of Markdown.
  agent: writer
  output_file: out/review.md
