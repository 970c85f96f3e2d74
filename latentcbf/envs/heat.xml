<!-- A hot plate, and a pot of milk with an upright handle on a bar across its rim. The milk is a rigid part of the pot. -->
<mujoco model="heat">
  <include file="panda.xml"/>

  <worldbody>
    <camera name="scene" pos=".82 .14 .24" xyaxes="-.4 .916 0 -.375 -.164 .912" fovy="42"/>
    <camera name="wide" pos="1.36 .72 .72" xyaxes="-.57 .82 0 -.27 -.188 .944" fovy="38"/>

    <geom name="stove" type="box" size=".1 .1 .01" pos=".5 0 .01" contype="1" friction=".3" priority="1"
          rgba=".6 .6 .62 1"/>
    <geom name="plate" type="cylinder" size=".075 .0005" pos=".5 0 .02" rgba=".12 .12 .12 1"/>

    <body name="pot">
      <freejoint/>
      <inertial mass=".2" pos="0 0 .02" diaginertia="2e-4 2e-4 3e-4"/>
      <geom name="hull" type="box" size=".04 .04 .027" pos="0 0 .027" group="3" contype="2" conaffinity="1"/>
      <geom name="pot_base" type="cylinder" size=".056 .01" pos="0 0 .01" rgba=".8 .42 .2 1"/>
      <geom name="pot_wall" type="cylinder" size=".055 .015" pos="0 0 .035" rgba=".8 .42 .2 1"/>
      <geom name="milk" type="cylinder" size=".05 .0005" pos="0 0 .05" rgba="1 .97 .8 1"/>
      <geom type="box" size=".055 .005 .002" pos="0 0 .052" rgba=".2 .2 .22 1"/>
      <geom name="handle" type="box" size=".006 .014 .014" pos="0 0 .068" contype="2" priority="3" condim="4"
            friction="1.2 .01 0" rgba=".2 .2 .22 1"/>
      <site name="grasp" pos="0 0 .064" group="4"/>
    </body>
  </worldbody>
</mujoco>
