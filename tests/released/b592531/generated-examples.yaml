version: 1
examples:
  halt:
  - Okay, I'll stop all the motors for you. Let's do this together.
  - I need to stop all the motors to complete this task. Can you help me?
  - I need to stop all the motors to finish this project. I'm ready to assist you.
