"""What feeds the stages: Faust on Kafka, or a loop over the journals."""
