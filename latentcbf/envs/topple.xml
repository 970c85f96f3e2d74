<!-- A tray with a handle at its -y end, a tall carton that stands loose on the tray, and a mat that marks the goal. -->
<mujoco model="topple">
  <include file="panda.xml"/>

  <worldbody>
    <camera name="scene" pos="1.12 .06 .27" xyaxes="0 1 0 -.3 0 .954" fovy="42"/>
    <camera name="wide" pos="1.6 .42 .6" xyaxes="-.3 .954 0 -.24 -.075 .968" fovy="36"/>

    <body name="tray">
      <freejoint/>
      <geom type="box" size=".055 .065 .004" pos="0 0 .004" mass=".3" contype="2" conaffinity="1" friction=".2"
            priority="1" rgba=".75 .55 .3 1"/>
      <geom name="handle" type="box" size=".006 .025 .012" pos="0 -.09 .015" mass=".01" contype="2"
            rgba=".75 .55 .3 1"/>
      <site name="grasp" pos="0 -.095 .014" group="4"/>
    </body>

    <body name="carton">
      <freejoint/>
      <geom type="box" size=".04 .011 .09" pos="0 0 .09" mass=".1" contype="2" conaffinity="3" friction=".9"
            priority="2" rgba=".9 .15 .1 1"/>
      <geom type="box" size=".0405 .0115 .015" pos="0 0 .1655" mass="0" rgba="1 .9 .1 1"/>
    </body>

    <body name="mat" mocap="true">
      <geom type="box" size=".09 .035 .0005" rgba=".15 .8 .3 1"/>
    </body>
  </worldbody>
</mujoco>
