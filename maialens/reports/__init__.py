"""What reports of experiments share: resumable runs, numbers with intervals, and a page."""
