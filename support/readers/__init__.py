"""From a folder as a user has it to labelled images: one file for each form."""
