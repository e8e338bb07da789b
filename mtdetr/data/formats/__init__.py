"""The parts of reading COCO, Pascal VOC and YOLO labels. `mtdetr.data.dataset` puts them together."""
