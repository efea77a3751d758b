"""Running a job on Amazon SageMaker."""
