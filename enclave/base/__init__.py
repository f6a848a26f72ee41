"""What every command shares on this machine: its folders, and its temporary files."""
