"""What the bridges to outside trainers share. None of it imports a trainer."""
