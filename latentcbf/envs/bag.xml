<!--
An open bag of candy, whose +x axis points to its opening.

Collision bits: 1 table, 2 the bag's solid hull, 4 its walls, 8 candy. Fingers and table collide with the hull,
and candy with the walls.
-->
<mujoco model="bag lift">
  <include file="panda.xml"/>

  <default>
    <default class="wall"><geom type="box" contype="4" rgba=".85 .1 .1 1"/></default>
    <default class="mouth"><geom type="box" rgba="1 .9 .1 1"/></default>
  </default>

  <worldbody>
    <camera name="scene" pos=".95 0 .28" xyaxes="0 1 0 -.39 0 .92" fovy="42"/>
    <camera name="wide" pos="1.42 -.78 .66" xyaxes=".57 .82 0 -.21 .146 .967" fovy="36"/>

    <body name="bag">
      <freejoint name="bag"/>
      <inertial mass=".03" pos="-.02 0 0" diaginertia="2e-5 7e-5 8e-5"/>
      <geom name="hull" type="box" size=".08 .025 .015" group="3" contype="2" conaffinity="1" friction=".4"/>
      <geom class="wall" size=".08 .025 .0015" pos="0 0 -.0135"/>
      <geom class="wall" size=".08 .025 .0015" pos="0 0 .0135"/>
      <geom class="wall" size=".08 .0015 .015" pos="0 .0235 0"/>
      <geom class="wall" size=".08 .0015 .015" pos="0 -.0235 0"/>
      <geom class="wall" size=".005 .025 .015" pos="-.075 0 0"/>
      <geom class="mouth" size=".0155 .025 .001" pos=".065 0 .015"/>
      <geom class="mouth" size=".0155 .001 .015" pos=".065 .025 0"/>
      <geom class="mouth" size=".0155 .001 .015" pos=".065 -.025 0"/>
    </body>

    <!-- Candy has only slide joints: if it could roll, pushing the bag along the table would spill it. -->
    <replicate count="6">
      <body name="candy">
        <joint type="slide" axis="1 0 0"/>
        <joint type="slide" axis="0 1 0"/>
        <joint type="slide" axis="0 0 1"/>
        <geom size=".009" mass=".004" contype="8" conaffinity="13" priority="1" friction=".8" rgba=".1 1 .2 1"/>
      </body>
    </replicate>
  </worldbody>
</mujoco>
