"""What the ops that work along one axis share."""
