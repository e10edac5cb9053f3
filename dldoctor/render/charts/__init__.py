"""Build the data series of the HTML page and the Perfetto trace. The page's JavaScript reads their field names."""
