"""Models from the forms that other libraries and files hold them in."""
