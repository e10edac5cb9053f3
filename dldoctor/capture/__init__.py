"""Code that runs inside the job. An error here must never reach the job."""
