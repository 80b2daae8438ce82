"""Dataset statistics, rendered as an HTML report and a Hugging Face dataset card."""
