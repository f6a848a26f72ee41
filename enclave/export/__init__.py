"""A bundle in the forms that container engines and Kubernetes take."""
