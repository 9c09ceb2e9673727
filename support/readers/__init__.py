"""From a folder as a user has it to labelled images. Start at folders.py.

one form each   coco, voc, yolo, masks, cvat, labelme, label_studio, tables, class_folders
what they use   listing, documents, shapes, tags; pairing, regions, legends; sheets, columns
for all forms   split_lists, leftovers, checks, splits
pixels          scans, images, dicom, nifti, spool
"""
