# SimCLR that also learns from a frozen encoder: --config teacher max_minutes=10
# Add teacher= for another encoder. The student and the views are chosen to suit the images.
teacher: hf:facebook/dinov2-small
max_minutes: 5
