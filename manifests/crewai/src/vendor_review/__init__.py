"""A crew that reviews a vendor's deliveries."""
