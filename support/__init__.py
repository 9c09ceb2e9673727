"""What a student can skip: options, files, drawings and reports."""
