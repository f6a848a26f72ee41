"""From a project's folder to a bundle."""
