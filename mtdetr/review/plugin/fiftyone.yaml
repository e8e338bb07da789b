name: "@mtdetr/review"
description: Mark images reviewed, plan the next batch, and export reviewed labels
license: Apache-2.0
operators:
  - mark_reviewed
  - mark_selected_reviewed
  - plan_next_batch
  - export_reviewed
