"""The finetune command: plan, then train on labels with the pretraining engine."""
