"""From scores to answers that a person can act on, and how far to trust them.

operating, calibration   a task's threshold, and which images are strange to it
reading, answering       files to images, and images to rows
arguments, saving        predict.py's flags, and where its rows go
labelled, outcomes       a labelled folder, and what was hit, missed or made up in it
scores, report, page     predict.py --report
export                   predict.py --export
"""
