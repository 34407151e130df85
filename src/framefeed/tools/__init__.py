"""What the commands do with any source: summaries, contact sheets, exports and measures of speed."""
