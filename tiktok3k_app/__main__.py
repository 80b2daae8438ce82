"""`python -m tiktok3k_app`."""

from tiktok3k_app.main import main

main()
