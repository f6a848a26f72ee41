"""What a bundle takes from the build machine besides Python: system files, and programs."""
