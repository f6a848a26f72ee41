"""The broker's listeners and routes. Handlers only translate between HTTP and calls."""
